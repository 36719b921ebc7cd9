# nomic's second contrastive stage: labelled queries with 7 hard negatives each, and Matryoshka.
# Find the negatives with `flexbert mine`, and write each source as for the first stage.
run_name: embed-stage2
max_seq_len: 8192  # of a row's texts together

model:
  name: flex_bert
  pretrained_checkpoint: checkpoints/embed-stage1

objective:
  name: embedding
  loss: contrastive
  scale: 50
  negatives: 7
  matryoshka: [256]  # and the full 768
  query_prompt: "search_query: "
  document_prompt: "search_document: "

train_loader:
  dataset:
    streams:
      msmarco: {local: data/msmarco}
      nq: {local: data/nq}
    split: train
    max_seq_len: ${max_seq_len}
    shuffle: true
    one_source_a_step: true
  num_workers: 1

eval_loader:
  dataset: {local: data/msmarco, split: validation, max_seq_len: "${max_seq_len}"}

optimizer: {name: adamw, lr: 2e-5, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01, filter_bias_norm_wd: true}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0.06dur}  # nomic warms up for 400 steps
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

max_duration: 1ep
global_train_batch_size: 256
count_padding_tokens: false
eval_interval: 500ba

save_folder: checkpoints/{run_name}
save_interval: 30m
save_num_checkpoints_to_keep: 2
autoresume: true
