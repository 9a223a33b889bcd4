FROM python:3.15-slim
WORKDIR /app/inbox
RUN mkdir phone && for name in 2021-beach.jpg "2021 old town.JPG" phone/2023-cat.jpeg 2022-list.txt 2023-cat.jpg.bak; \
    do echo "$name" > "$name"; done
WORKDIR /app
