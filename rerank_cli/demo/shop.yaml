first_stage: {multi_match: {query: "{{query}}", fields: [title, description, maker.name]}}
features:
  first_stage: {first_stage: score}
  title: {query: {match: {title: "{{query}}"}}}
  title_all_terms: {query: {match: {title: {query: "{{query}}", operator: and}}}}
  description: {query: {match: {description: "{{query}}"}}}
  maker: {query: {match: {maker.name: "{{query}}"}}}
  shelf: {query: {match: {shelf: "{{query}}"}}}
  department: {field: department, categorical: true}
  in_stock: {field: in_stock}
  rating: {field: reviews.rating}
  n_reviews: {field: reviews.count}
  lowest_price: {field: offers.price, reduce: min}
  age: {age: listed}
  query_terms: {query_length: terms}
  title_terms: {field_length: title}
  query_in_title: {overlap: title}
  title_against_best: {relative: title}
