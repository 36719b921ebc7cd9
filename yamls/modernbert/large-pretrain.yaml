# ModernBERT-large, stage 1 of 3, grown from the pretrained base model.
extends: base-pretrain.yaml

run_name: modernbert-large-pretrain

init_from_checkpoint:
  checkpoint_load_path: checkpoints/modernbert-base-pretrain
  mode: tile_weights_from_middle

model:
  model_config: {num_hidden_layers: 28, hidden_size: 1024, intermediate_size: 2624, num_attention_heads: 16}

train_loader:
  batch_size_warmup_global_min_size: 448
  batch_size_warmup_tokens: 10_000_000_000tok

optimizer:
  lr: 5e-4

scheduler:
  t_warmup: 2_000_000_000tok
  # The published run stopped improving, and was taken back to go on at 5e-5, with a weight decay of 1e-6.
  drops: [{at: 900_000_000_000tok, factor: 0.1}]

global_train_batch_size: 4928
device_train_microbatch_size: 56
seed: 314
