# SmolLM2-135M-Instruct as a classifier of sentence pairs, in steps that suit a CPU. Set data.train.
run:
  dir: runs/snli
model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct
  evidence_offset: query
data:
  holdout: 0.0
train:
  epochs: 3
  seq_length: 512
  global_batch_size: 1
  precision: native
  lr: 4.0e-4
  warmup_steps: 15
  min_lr_ratio: 0.0
  freeze: [embedding.*, "decoder.layers.{0..11}.*"]
checkpoint:
  keep: 1
  every: 0
objective:
  vacuity: wrong_token
  weight: 0.5
