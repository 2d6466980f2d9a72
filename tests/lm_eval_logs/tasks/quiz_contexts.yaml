include: quiz_mc.yaml
task: quiz_contexts
doc_to_text: !function contexts.get_gold_index
doc_to_choice: !function contexts.build_contexts
doc_to_target: "as everyone knows."
metric_list:
  - metric: acc
