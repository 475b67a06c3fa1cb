# Training inside Shardline's image under Apptainer. The run's own paths are mounted without being listed.
# Copy this file, and put in your cluster's names.
slurm:
  partition: gpu
  account: my-project
  cpus_per_rank: 8
  time: 12h
  setup:
    - module load apptainer
  container:
    runtime: apptainer
    image: /scratch/my-project/shardline.sif
    gpus: nvidia  # or amd, with the ROCm image
    mounts:
      - /datasets:ro
