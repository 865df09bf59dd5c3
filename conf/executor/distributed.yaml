_target_: sg.engine.executors.Distributed
timeout: 60.0  # seconds of silence from a rank that end the job
replicas: 1  # pipelines, each of which takes a share of every batch
link:  # a slower network to simulate
  latency_ms: 0.0  # in each direction
  megabits: null  # a second; null: no limit
