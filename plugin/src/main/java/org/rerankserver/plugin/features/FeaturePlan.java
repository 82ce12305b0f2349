package org.rerankserver.plugin.features;

import java.io.IOException;
import java.util.List;
import java.util.Objects;
import org.opensearch.core.common.io.stream.StreamInput;
import org.opensearch.core.common.io.stream.StreamOutput;
import org.opensearch.core.xcontent.XContentBuilder;
import org.opensearch.index.query.QueryBuilder;
import org.opensearch.search.SearchExtBuilder;

/** What the shards compute for one search. It travels to them in the search's {@code ext}. */
public final class FeaturePlan extends SearchExtBuilder {
    public static final String NAME = "grpc_rerank_plan";

    final List<String> columns;
    final List<QueryBuilder> queries;
    final List<FieldSpec> fields;

    public FeaturePlan(List<String> columns, List<QueryBuilder> queries, List<FieldSpec> fields) {
        this.columns = columns;
        this.queries = queries;
        this.fields = fields;
    }

    public FeaturePlan(StreamInput in) throws IOException {
        this(in.readStringList(), in.readNamedWriteableList(QueryBuilder.class), in.readList(FieldSpec::new));
    }

    public boolean isEmpty() {
        return columns.isEmpty() && fields.isEmpty();
    }

    @Override
    public String getWriteableName() {
        return NAME;
    }

    @Override
    public void writeTo(StreamOutput out) throws IOException {
        out.writeStringCollection(columns);
        out.writeNamedWriteableList(queries);
        out.writeList(fields);
    }

    /** Adds nothing, so that a search in the slow log can be sent again. */
    @Override
    public XContentBuilder toXContent(XContentBuilder builder, Params params) {
        return builder;
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof FeaturePlan that
                && columns.equals(that.columns)
                && queries.equals(that.queries)
                && fields.equals(that.fields);
    }

    @Override
    public int hashCode() {
        return Objects.hash(columns, queries, fields);
    }
}
