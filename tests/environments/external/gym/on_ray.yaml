on_ray:
  resources_servers:
    on_ray: {entrypoint: app.py, domain: other}
on_ray_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: on_ray}
      model_server: {type: responses_api_models, name: policy_model}
