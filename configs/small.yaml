# 2.7M parameters and 4M tokens: enough to compare credal attention with its twin on a CPU.
run:
  dir: runs/small
model:
  layers: 4
  hidden_size: 192
  ffn_size: 512
  heads: 6
  kv_heads: 2
  vocab_size: 6144
  tie_embeddings: true
train:
  steps: 1000
  seq_length: 256
  global_batch_size: 16
  lr: 2.0e-3
  warmup_steps: 50
  validate_every: 100
  validation_samples: 1024
checkpoint:
  every: 200
  keep: 1
