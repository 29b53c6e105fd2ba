# The image holds fedsim alone. The kit and the data are mounted when it runs.
FROM python:3.12-slim
COPY --from=fedsim . /tmp/fedsim
RUN pip install --no-cache-dir /tmp/fedsim && rm -r /tmp/fedsim
ENTRYPOINT ["fedsim"]
