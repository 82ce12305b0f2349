package org.rerankserver.plugin.stats;

import java.util.List;
import org.opensearch.core.common.Strings;
import org.opensearch.rest.RestRequest;
import org.opensearch.rest.action.RestActions;
import org.rerankserver.plugin.host.Actions;
import org.rerankserver.plugin.host.Host;

/** Serves the statistics of all nodes, or of those that a node filter such as {@code _local} picks. */
public final class StatsEndpoint extends Host.Endpoint {
    @Override
    public String getName() {
        return "grpc_rerank_stats";
    }

    @Override
    public List<Route> routes() {
        return List.of(
                new Route(RestRequest.Method.GET, "/_plugins/_grpc_rerank/stats"),
                new Route(RestRequest.Method.GET, "/_plugins/_grpc_rerank/stats/{nodes}"));
    }

    @Override
    protected RestChannelConsumer prepare(RestRequest request, Actions actions) {
        var wanted = new StatsAction.Request(Strings.splitStringByCommaToArray(request.param("nodes")));
        return channel ->
                actions.execute(StatsAction.TYPE, wanted, new RestActions.NodesResponseRestListener<>(channel));
    }
}
