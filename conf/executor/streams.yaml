_target_: sg.engine.executors.Streams
graphs: true
devices: null
concurrent: true  # false: one stream for all stages, as a baseline
