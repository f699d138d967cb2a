# Llama 3.2 1B's shape (1.2B parameters), for 1 to 128 GPUs of 80 GB; 31B tokens. Set data.train.
run:
  dir: runs/1b
model:
  layers: 16
  hidden_size: 2048
  ffn_size: 8192
  heads: 32
  kv_heads: 8
  vocab_size: 128256
  tie_embeddings: true
  rope_theta: 500000.0
train:
  steps: 30000
  seq_length: 4096
  global_batch_size: 256
  micro_batch_size: 2
  lr: 6.0e-4
  warmup_steps: 1000
  validate_every: 500
checkpoint:
  every: 1000
