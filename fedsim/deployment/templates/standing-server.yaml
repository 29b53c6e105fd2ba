# FEDSIM_SOURCE=/path/to/fedsim docker compose up --build
name: fedsim-server
services:
  server:
    build:
      context: .
      additional_contexts:
        fedsim: ${FEDSIM_SOURCE:?name the folder or git URL of fedsim <<version>>}
    command: [deploy, server, /kit, --listen, "0.0.0.0:<<port>>"]
    restart: unless-stopped
    ports: ["<<port>>:<<port>>"]
    volumes:
      - .:/kit
