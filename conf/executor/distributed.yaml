_target_: sg.engine.executors.Distributed
timeout: 60.0  # seconds of silence from a rank that end the job
