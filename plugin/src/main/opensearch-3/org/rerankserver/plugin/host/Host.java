package org.rerankserver.plugin.host;

import java.io.IOException;
import java.util.Collection;
import java.util.function.Supplier;
import org.apache.lucene.search.BooleanClause;
import org.apache.lucene.search.Query;
import org.opensearch.cluster.metadata.IndexNameExpressionResolver;
import org.opensearch.cluster.service.ClusterService;
import org.opensearch.common.settings.Settings;
import org.opensearch.core.common.io.stream.NamedWriteableRegistry;
import org.opensearch.core.common.io.stream.StreamInput;
import org.opensearch.core.xcontent.NamedXContentRegistry;
import org.opensearch.env.Environment;
import org.opensearch.env.NodeEnvironment;
import org.opensearch.index.query.BaseQueryRewriteContext;
import org.opensearch.index.query.QueryRewriteContext;
import org.opensearch.plugins.Plugin;
import org.opensearch.repositories.RepositoriesService;
import org.opensearch.rest.BaseRestHandler;
import org.opensearch.rest.RestRequest;
import org.opensearch.script.ScriptService;
import org.opensearch.threadpool.ThreadPool;
import org.opensearch.transport.TransportRequest;
import org.opensearch.transport.client.Client;
import org.opensearch.transport.client.node.NodeClient;
import org.opensearch.watcher.ResourceWatcherService;

/** The names that OpenSearch 3 and its Lucene changed, as OpenSearch 3 has them. */
public final class Host {
    private Host() {}

    public static Query query(BooleanClause clause) {
        return clause.query();
    }

    public static BooleanClause.Occur occur(BooleanClause clause) {
        return clause.occur();
    }

    /** Has no client, so its lookups can be counted but not run. */
    public static QueryRewriteContext trialRewrite(NamedXContentRegistry parsers) {
        return new BaseQueryRewriteContext(parsers, null, null, System::currentTimeMillis);
    }

    public static final class NodeRequest extends TransportRequest {
        public NodeRequest() {}

        public NodeRequest(StreamInput in) throws IOException {
            super(in);
        }
    }

    public abstract static class Endpoint extends BaseRestHandler {
        protected abstract RestChannelConsumer prepare(RestRequest request, Actions actions);

        @Override
        protected final RestChannelConsumer prepareRequest(RestRequest request, NodeClient client) {
            return prepare(request, client::execute);
        }
    }

    public abstract static class BasePlugin extends Plugin {
        /** Returns the components to inject. */
        protected abstract Collection<Object> start(Settings settings, ClusterService cluster, ThreadPool threads);

        @Override
        public final Collection<Object> createComponents(
                Client client,
                ClusterService cluster,
                ThreadPool threads,
                ResourceWatcherService watcher,
                ScriptService scripts,
                NamedXContentRegistry parsers,
                Environment environment,
                NodeEnvironment nodeEnvironment,
                NamedWriteableRegistry readers,
                IndexNameExpressionResolver indexNames,
                Supplier<RepositoriesService> repositories) {
            return start(environment.settings(), cluster, threads);
        }
    }
}
