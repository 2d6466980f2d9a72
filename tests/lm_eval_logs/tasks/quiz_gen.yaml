task: quiz_gen
dataset_path: json
dataset_kwargs: {data_files: {test: quiz.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "{{question}}"
doc_to_target: answer
generation_kwargs: {until: ["\n"], max_gen_toks: 6, do_sample: false}
filter_list:
  - name: first-word
    filter:
      - {function: regex, regex_pattern: "(\\w+)"}
      - function: take_first
metric_list:
  - {metric: exact_match, ignore_case: true}
