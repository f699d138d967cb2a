# SmolLM2-135M-Instruct on questions of which half have no answer, in steps that suit a CPU. Set data.train.
run:
  dir: runs/squad2
model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct
  evidence_offset: query
data:
  share_prefixes: true  # a passage has about ten questions
train:
  epochs: 2
  seq_length: 1024
  global_batch_size: 1
  precision: native
  lr: 3.0e-4
  warmup_steps: 15
  min_lr_ratio: 0.0
  freeze: [embedding.*, "decoder.layers.{0..11}.*"]
  validate_every: 0
checkpoint:
  keep: 1
objective:
  vacuity: unanswerable
  weight: 3.0
