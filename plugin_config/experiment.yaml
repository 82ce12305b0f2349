# Three ways to weigh relevance, diversity and freshness. docs/experiments.md describes each key.
# Rehearse it with: rerank experiment simulate --config plugin_config/experiment.yaml
query_types:
  news: [latest, new]

objectives:
  freshness: {field: published, half_life: 30d, by_query_type: {news: 7d}}
  diversity: {fields: [genres]}

events: {store: events.db}

# With no `models`, relevance is the engine's own score.
experiment:
  name: weights
  arms:
    fixed:
      share: 0.34
      weights: {relevance: 0.7, diversity: 0.2, freshness: 0.1}
    contextual:
      share: 0.33
      weights: {relevance: 1.0}
      contextual:
        rules:
          - {when: {device: mobile}, weights: {relevance: 0.25, freshness: 0.75}}
          - {when: {device: tablet}, weights: {relevance: 0.5, diversity: 0.5}}
    learned:
      share: 0.33
      bandit: {context: [device]}
