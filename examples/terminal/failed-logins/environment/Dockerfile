FROM python:3.15-slim
WORKDIR /app
COPY files/ /app/
RUN gzip logs/auth.log.2
