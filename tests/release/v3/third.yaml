extends: second.yaml
train_loader: {dataset: {local: null, streams: {renamed: {local: web}}}}
