# FEDSIM_SOURCE=/path/to/fedsim DATA_FOLDER=/path/to/folder DATA_FILE=rows.csv docker compose up --build
services:
  site:
    build:
      context: .
      additional_contexts:
        fedsim: ${FEDSIM_SOURCE:?name the folder or git URL of fedsim <<version>>}
    command: [deploy, site, /kit, --data, "/data/${DATA_FILE:?name the file in DATA_FOLDER}"]
    environment: [HTTPS_PROXY]
    volumes:
      - .:/kit
      - ${DATA_FOLDER:?name the folder that holds the data}:/data:ro
