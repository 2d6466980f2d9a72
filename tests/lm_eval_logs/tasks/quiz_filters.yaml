include: quiz_gen.yaml
task: quiz_filters
dataset_kwargs: {data_files: {test: reversed.jsonl}}
filter_list:
  - name: strict-match
    filter:
      - {function: regex, regex_pattern: "^ (\\w+)[.,]"}
      - function: take_first
  - name: flexible-extract
    filter:
      - {function: regex, regex_pattern: "(\\w+)"}
      - function: take_first
