_target_: sg.models.hugging_face
name: null  # a causal language model on the Hugging Face Hub, or a folder
config: {}  # changes to its config; without a name, a model_type and its settings
pretrained: true  # false: the named model's shape, with new weights
