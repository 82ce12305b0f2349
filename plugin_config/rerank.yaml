# Every kind of feature, on an index of products. docs/features.md describes each kind.
opensearch:
  url: "${OPENSEARCH_URL}"
  index: products

# The query that your application sends.
first_stage: {multi_match: {query: "{{query}}", fields: [title, description]}}

features:
  first_stage: {first_stage: score}
  title: {query: {match: {title: "{{query}}"}}}
  title_phrase: {query: {match_phrase: {title: "{{query}}"}}}
  in_department: {query: {term: {department: "{{context.department}}"}}}
  rating: {field: reviews.rating}
  lowest_price: {field: offers.price, reduce: min}
  maker: {field: maker.name, categorical: true}
  is_accessory: {field: department, contains: Accessories}
  days_listed: {age: listed}
  device: {context: device, categorical: true}
  query_terms: {query_length: terms}
  title_terms: {field_length: title}
  query_in_title: {overlap: title}
  title_against_best: {relative: title}
  rank: {relative: first_stage, form: rank}

models:
  ltr: models/ltr

pipeline: {window: 50, timeout_ms: 500}
