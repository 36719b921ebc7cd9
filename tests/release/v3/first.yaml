model:
  name: flex_bert
  tokenizer_name: tokenizer
  model_config:
    vocab_size: 96
    num_hidden_layers: 1
    hidden_size: 16
    intermediate_size: 16
    num_attention_heads: 2
    attention_layer: rope
    mlp_layer: glu
    embedding_layer: sans_pos
    qk_norm: true
objective: {name: electra}
train_loader:
  dataset: {local: web, split: train, max_seq_len: 16, shuffle: true, mlm_probability: 0.3}
  num_workers: 0
  sequence_packing: true
optimizer: {name: stableadamw, lr: 3e-3}
scheduler: {name: constant_with_warmup, t_warmup: 1ba}
max_duration: 4ba
global_train_batch_size: 4
save_interval: 2ba
save_num_checkpoints_to_keep: 1
