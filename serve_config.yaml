# serve run serve_config.yaml. Every key is described in docs/reference/config.md.
proxy_location: HeadOnly
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {log_level: WARNING, enable_access_log: false}
# A quieter controller leaves the cores to the model.
controller_options:
  runtime_env: {env_vars: {RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"}}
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
