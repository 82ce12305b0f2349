package org.rerankserver.plugin.stats;

import java.io.IOException;
import java.util.List;
import java.util.Map;
import java.util.function.Supplier;
import org.opensearch.action.ActionType;
import org.opensearch.action.FailedNodeException;
import org.opensearch.action.support.ActionFilters;
import org.opensearch.action.support.nodes.BaseNodeResponse;
import org.opensearch.action.support.nodes.BaseNodesRequest;
import org.opensearch.action.support.nodes.BaseNodesResponse;
import org.opensearch.action.support.nodes.TransportNodesAction;
import org.opensearch.cluster.ClusterName;
import org.opensearch.cluster.node.DiscoveryNode;
import org.opensearch.cluster.service.ClusterService;
import org.opensearch.common.inject.Inject;
import org.opensearch.core.common.io.stream.StreamInput;
import org.opensearch.core.common.io.stream.StreamOutput;
import org.opensearch.core.xcontent.ToXContentFragment;
import org.opensearch.core.xcontent.XContentBuilder;
import org.opensearch.threadpool.ThreadPool;
import org.opensearch.transport.TransportService;
import org.rerankserver.plugin.host.Host.NodeRequest;

/** Gathers every node's statistics. They travel as a map, so nodes of different releases understand each other. */
public final class StatsAction
        extends TransportNodesAction<StatsAction.Request, StatsAction.Response, NodeRequest, StatsAction.NodeStats> {
    public static final ActionType<Response> TYPE =
            new ActionType<>("cluster:monitor/grpc_rerank/stats", Response::new);

    /** This node's statistics. A class of its own, because components are injected by class. */
    public record Source(Supplier<Map<String, Object>> stats) {}

    private final Source source;

    @Inject
    public StatsAction(
            ThreadPool threads,
            ClusterService cluster,
            TransportService transport,
            ActionFilters filters,
            Source source) {
        super(
                TYPE.name(),
                threads,
                cluster,
                transport,
                filters,
                Request::new,
                NodeRequest::new,
                ThreadPool.Names.MANAGEMENT,
                NodeStats.class);
        this.source = source;
    }

    @Override
    protected Response newResponse(Request request, List<NodeStats> nodes, List<FailedNodeException> failures) {
        return new Response(clusterService.getClusterName(), nodes, failures);
    }

    @Override
    protected NodeRequest newNodeRequest(Request request) {
        return new NodeRequest();
    }

    @Override
    protected NodeStats newNodeResponse(StreamInput in) throws IOException {
        return new NodeStats(in);
    }

    @Override
    protected NodeStats nodeOperation(NodeRequest request) {
        return new NodeStats(clusterService.localNode(), source.stats().get());
    }

    public static final class Request extends BaseNodesRequest<Request> {
        Request(String[] nodes) {
            super(nodes);
        }

        Request(StreamInput in) throws IOException {
            super(in);
        }
    }

    public static final class NodeStats extends BaseNodeResponse {
        private final Map<String, Object> stats;

        NodeStats(DiscoveryNode node, Map<String, Object> stats) {
            super(node);
            this.stats = stats;
        }

        NodeStats(StreamInput in) throws IOException {
            super(in);
            stats = in.readMap();
        }

        @Override
        public void writeTo(StreamOutput out) throws IOException {
            super.writeTo(out);
            out.writeMap(stats);
        }
    }

    public static final class Response extends BaseNodesResponse<NodeStats> implements ToXContentFragment {
        Response(ClusterName cluster, List<NodeStats> nodes, List<FailedNodeException> failures) {
            super(cluster, nodes, failures);
        }

        Response(StreamInput in) throws IOException {
            super(in);
        }

        @Override
        protected List<NodeStats> readNodesFrom(StreamInput in) throws IOException {
            return in.readList(NodeStats::new);
        }

        @Override
        protected void writeNodesTo(StreamOutput out, List<NodeStats> nodes) throws IOException {
            out.writeList(nodes);
        }

        @Override
        public XContentBuilder toXContent(XContentBuilder json, Params params) throws IOException {
            json.startObject("nodes");
            for (NodeStats each : getNodes()) {
                json.startObject(each.getNode().getId())
                        .field("name", each.getNode().getName())
                        .mapContents(each.stats)
                        .endObject();
            }
            return json.endObject();
        }
    }
}
