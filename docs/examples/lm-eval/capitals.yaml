task: capitals
dataset_path: json
dataset_kwargs:
  data_files: docs/examples/lm-eval/capitals.jsonl
test_split: train
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: cities
doc_to_target: right
metric_list:
  - metric: acc
