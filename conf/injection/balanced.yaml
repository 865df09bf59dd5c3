# Stages of about equal cost.
stages: 2
