extends: first.yaml
train_loader: {dataset: {local: long, max_seq_len: 24}}
