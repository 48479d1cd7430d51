# serve run serve_config.yaml. Every key is described in docs/reference/config.md.
proxy_location: HeadOnly
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {log_level: WARNING, enable_access_log: false}
controller_options:
  runtime_env:
    env_vars:
      # A shorter way from Serve's proxy to the graph, which saves most of a request's CPU.
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: rollgraph.transport.proxy.middlewares
      # Slower timers leave the cores to the model.
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"
applications:
  - name: rollgraph
    import_path: graphs.rollout:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      dtype: auto
      logprobs_mode: processed
      state_dir: .rollgraph
      keep_versions: 8
      pools:
        # `auto` is vLLM on a GPU, MLX on Apple silicon, and torch elsewhere.
        - {name: main, backend: auto, replicas: 1}
