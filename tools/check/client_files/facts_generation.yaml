task: facts_generation
dataset_path: json
dataset_kwargs:
  data_files:
    test: facts.jsonl
test_split: test
output_type: generate_until
doc_to_text: start
doc_to_target: " {{endings[right]}}"
generation_kwargs:
  until: [".", ",", "\n"]
  max_gen_toks: 12
  do_sample: false
metric_list:
  - metric: exact_match
