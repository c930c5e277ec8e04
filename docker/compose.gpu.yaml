# docker compose -f compose.yaml -f compose.gpu.yaml up --build
services:
  worker:
    image: boxcue:local-gpu
    build:
      args:
        TORCH_INDEX: ""
    environment:
      BOXCUE_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
