apiVersion: v2
name: shardline
description: One Shardline training run, as an Indexed Job
version: 0.1.0
appVersion: 0.1.0
