# A ModernBERT small enough for a laptop's CPU.
run_name: demo
max_seq_len: 128

model:
  name: flex_bert
  tokenizer_name: tokenizer
  disable_train_metrics: true
  model_config:
    vocab_size: 2048
    num_hidden_layers: 3
    hidden_size: 128
    intermediate_size: 192
    num_attention_heads: 4
    attention_layer: rope
    mlp_layer: glu
    embedding_layer: sans_pos
    norm_kwargs: {bias: false}
    skip_first_prenorm: true
    final_norm: true
    head_pred_act: gelu
    sliding_window: 16
    global_attn_every_n_layers: 3
    attn_out_dropout_prob: 0.1
    init_method: full_megatron
    init_std: 0.05

train_loader:
  dataset: {local: data, split: train, max_seq_len: "${max_seq_len}", shuffle: true, mlm_probability: 0.3}
  sequence_packing: true

eval_loader:
  dataset: {local: data, split: validation, max_seq_len: "${max_seq_len}", mlm_probability: 0.15}

optimizer: {name: decoupled_stableadamw, lr: 3e-3, weight_decay: 1e-5, filter_bias_norm_wd: true}
scheduler: {name: warmup_stable_decay, t_warmup: 0.05dur, t_decay: 0.3dur}

max_duration: 400ba
global_train_batch_size: 16
device_train_microbatch_size: 32
count_padding_tokens: false
precision: fp32
device: cpu

eval_interval: 0.25dur
console_log_interval: 0.1dur
save_folder: run
save_num_checkpoints_to_keep: 2
autoresume: true
