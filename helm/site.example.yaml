# For `shardline submit run.yaml --on kubernetes --site site.yaml`.
# Apart from `namespace`, the keys are those of values.yaml.
kubernetes:
  namespace: research
  image: registry.example.com/shardline:0.1.0-cuda
  imagePullSecrets: [registry]
  runs: {claim: shared, subPath: runs}
  data: {claim: shared, subPath: data}
  gpu:
    types:
      h100: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  extraResources: {rdma/ib: 1}
  podAnnotations: {k8s.v1.cni.cncf.io/networks: infiniband}
  env: {NCCL_IB_HCA: mlx5}
  secretEnv:
    HF_TOKEN: {name: hub, key: token}
  podMonitor: {enabled: true}
