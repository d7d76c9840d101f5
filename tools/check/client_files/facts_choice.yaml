# A model wrote facts.jsonl and its answers. It serves to compare two backends, not to rank models.
task: facts_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: facts.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: endings
doc_to_target: right
metric_list:
  - metric: acc
