version: 1
opensearch: {url: "https://search.example.com:9200", index: movies, username: ana, password: "${PASSWORD}"}
first_stage: {multi_match: {query: "{{query}}", fields: [title, overview]}}
features:
  first_stage: {first_stage: score}
  title_bm25: {query: {match: {title: "{{query}}"}}}
  lowest_price: {field: offers.price, reduce: min}
  studio: {field: studio, categorical: true}
  is_drama: {field: genres, contains: Drama}
  age: {age: released}
  hour: {context: hour}
  query_terms: {query_length: terms}
  title_terms: {field_length: title}
  pairs: {overlap: title, form: pairs}
  rank: {relative: title_bm25, form: rank}
  cosine: {text_model: text-model-1, fields: [title], vectors: vectors-1.npz, max_tokens: 32}
models:
  best: {cascade: [first_stage, text], top: 20}
  ltr: model-1
  text: {text_model: text-model-1, template: "{{title}}. {{overview}}", precision: float32, cache_size: 100}
query_types: {news: [latest, breaking news]}
objectives:
  freshness: {field: released, half_life: 30d, by_query_type: {news: 2d}}
  diversity: {fields: [genres], method: xquad}
  fairness: {field: studio, targets: {indie: 0.3}}
  margin: {field: margin, scale: log}
events: {store: events.db, retention: 30d, reward: {click: 1, purchase: 3}, actions: {product_open: click}}
experiment:
  name: weights
  baseline: fixed
  metric: conversion
  arms:
    fixed: {share: 0.25, weights: {relevance: 0.7, diversity: 0.2, freshness: 0.1}}
    contextual:
      share: 0.25
      contextual:
        rules: [{when: {device: mobile}, weights: {relevance: 0.25, freshness: 0.75}}]
    learned: {share: 0.25, bandit: {context: [device], reward_window: 5m, floor: 0.05}}
    duel: {share: 0.25, interleave: [fixed, contextual]}
pipeline: {name: films, window: 50, timeout_ms: 300, server_address: ["a:50051", "b:50051"]}
releases: "s3://bucket/rerank"
server: {host: 0.0.0.0, http_port: 8080, workers: 2, token: "${TOKEN}"}
