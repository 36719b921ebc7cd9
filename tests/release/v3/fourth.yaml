extends: second.yaml
