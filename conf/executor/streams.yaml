_target_: sg.engine.executors.Streams
graphs: true
devices: null
