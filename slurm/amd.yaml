# Whole AMD nodes, at a site that forbids requeueing and whose compute nodes are offline.
# Copy this file, and put in your cluster's names.
slurm:
  partition: gpu
  account: my-project
  gpu_names: {mi300x: any}  # the partition has one type, and Slurm does not name it
  gpu_option: gpus-per-node
  time: 24h
  requeue: false
  interface: hsn0  # RCCL reads the same variables as NCCL
  setup:
    - module load rocm
  env:
    HF_HOME: /scratch/my-project/huggingface
    NCCL_DEBUG: WARN
  sbatch:
    exclusive: true
  prepare:
    where: login
