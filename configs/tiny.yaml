# About a million parameters, for two CPU cores. This is the model that runs with no config at all.
run:
  dir: runs/tiny
model:
  layers: 4
  hidden_size: 128
  ffn_size: 384
  heads: 4
  kv_heads: 2
  tie_embeddings: true
train:
  steps: 400
  seq_length: 128
  global_batch_size: 16
