group: quiz_group
task: [quiz_text_target, quiz_digits]
aggregate_metric_list:
  - {metric: acc, weight_by_size: true}
