# 1.1M parameters and 2M tokens: a few minutes on one core, for the experiments on unfamiliar text. Set data.train.
run:
  dir: runs/wikipedia
model:
  layers: 3
  hidden_size: 128
  ffn_size: 384
  heads: 4
  kv_heads: 2
  vocab_size: 4096
train:
  steps: 1000
  seq_length: 256
  global_batch_size: 8
  lr: 3.0e-3
  warmup_steps: 50
  validate_every: 0
