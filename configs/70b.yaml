# Llama 3 70B's shape, for a multiple of 64 GPUs of 80 GB; 1.4T tokens. Set data.train.
run:
  dir: runs/70b
model:
  layers: 80
  hidden_size: 8192
  ffn_size: 28672
  heads: 64
  kv_heads: 8
  vocab_size: 128256
  tie_embeddings: false
  rope_theta: 500000.0
  init_std: 0.01
train:
  steps: 170000
  seq_length: 8192
  global_batch_size: 1024
  micro_batch_size: 1
  lr: 1.5e-4
  warmup_steps: 2000
  validate_every: 500
parallel:
  tensor: 8
  pipeline: 8
  interleave: 2
checkpoint:
  every: 250
