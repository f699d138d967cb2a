# SmolLM2-135M on medical board questions. Set data.train. A model this small stays near chance on them:
# medqa_3b.yaml is the recipe for one that does not.
run:
  dir: runs/medqa
model:
  init_from: HuggingFaceTB/SmolLM2-135M
  choice_head: random_set
  context_length: 512
data:
  holdout: 0
train:
  epochs: 1
  seq_length: 512
  global_batch_size: 4
  micro_batch_size: 1
  precision: native
  lr: 1.0e-4
  warmup_steps: 5
  freeze: [embedding.*, "decoder.layers.{0..19}.*"]
