package org.rerankserver.plugin.features;

import java.io.IOException;
import java.util.Map;
import java.util.function.UnaryOperator;
import org.opensearch.common.xcontent.LoggingDeprecationHandler;
import org.opensearch.common.xcontent.json.JsonXContent;
import org.opensearch.core.common.bytes.BytesReference;
import org.opensearch.core.xcontent.NamedXContentRegistry;
import org.opensearch.core.xcontent.XContentParser;
import org.opensearch.index.query.AbstractQueryBuilder;
import org.opensearch.index.query.MatchNoneQueryBuilder;
import org.opensearch.index.query.QueryBuilder;
import org.opensearch.index.query.Rewriteable;
import org.rerankserver.plugin.host.Host;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.RerankFailure;
import org.rerankserver.plugin.search.RerankParams;

/** One column of the feature matrix: a template that gives a query for each search. */
public final class FeatureQuery {
    private final String column;
    private final QueryTemplate template;
    private final NamedXContentRegistry registry;
    private volatile QueryBuilder constant;

    public FeatureQuery(String column, Map<String, Object> template, NamedXContentRegistry registry) {
        this.column = column;
        this.registry = registry;
        try {
            this.template = new QueryTemplate(template);
        } catch (IllegalArgumentException e) {
            throw new IllegalArgumentException(describe(column, e));
        }
    }

    public String column() {
        return column;
    }

    /** Fails if the template is no query. One that reads the context may take any shape, and is let through. */
    public void validate() {
        if (template.placeholders().stream().noneMatch(name -> name.startsWith(QueryTemplate.CONTEXT))) {
            parse(name -> "1");
        }
    }

    /** Returns the query for one search. If the search lacks a value that it needs, it matches nothing. */
    public QueryBuilder forSearch(RerankParams params) {
        if (template.placeholders().isEmpty()) {
            if (constant == null) {
                constant = parse(UnaryOperator.identity());
            }
            return constant;
        }
        for (String name : template.placeholders()) {
            if (QueryTemplate.valueOf(name, params) == null) {
                return new MatchNoneQueryBuilder();
            }
        }
        return parse(name -> QueryTemplate.valueOf(name, params));
    }

    private QueryBuilder parse(UnaryOperator<String> values) {
        try (XContentParser parser = JsonXContent.jsonXContent.createParser(
                registry, LoggingDeprecationHandler.INSTANCE, BytesReference.toBytes(template.render(values)))) {
            QueryBuilder query = AbstractQueryBuilder.parseInnerQueryBuilder(parser);
            // A trial rewrite, whose lookups are counted and never run. A shard could not run them either.
            var trial = Host.trialRewrite(registry);
            Rewriteable.rewrite(query, trial);
            if (trial.hasAsyncActions()) {
                throw new IllegalArgumentException(
                        "a feature query cannot look up another document, as a terms lookup or an indexed shape does");
            }
            return query;
        } catch (IOException | RuntimeException e) {
            throw new RerankFailure(new Reason(Reason.Code.FEATURE_ERROR, describe(column, e)), e);
        }
    }

    /** Names the column and the innermost cause, which is the one that says what is wrong. */
    static String describe(String column, Throwable error) {
        Throwable cause = error;
        for (int depth = 0; depth < 10 && cause.getCause() != null; depth++) {
            cause = cause.getCause();
        }
        return "column [" + column + "]: " + (cause.getMessage() == null ? cause : cause.getMessage());
    }
}
