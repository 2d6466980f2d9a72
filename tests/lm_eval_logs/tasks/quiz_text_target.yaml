include: quiz_mc.yaml
task: quiz_text_target
doc_to_target: answer
num_fewshot: 1
metric_list:
  - metric: acc
  - metric: acc_mutual_info
