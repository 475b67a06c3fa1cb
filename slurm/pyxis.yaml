# Training inside Shardline's image under Pyxis and enroot, in a partition whose jobs are preempted.
# Copy this file, and put in your cluster's names.
slurm:
  partition: preemptible
  account: my-project
  gpu_option: gpus-per-node
  time: 4h
  sbatch:
    exclusive: true
  container:
    runtime: pyxis
    image: /scratch/my-project/shardline.sqsh  # or REGISTRY#IMAGE:TAG, which each allocation pulls
    args: [--no-container-mount-home]
