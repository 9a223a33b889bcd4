FROM python:3.15-slim
WORKDIR /app
COPY files/ /app/
