import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Restricts the settings of topics with "policed" in their name, as a hosted Kafka does for all. */
public class Policy implements CreateTopicPolicy {
    public void validate(RequestMetadata topic) {
        Map<String, String> settings = topic.configs();
        boolean forbidden = settings.containsKey("unclean.leader.election.enable")
            || "-1".equals(settings.get("retention.ms"));
        if (forbidden && topic.topic().contains("policed")) {
            throw new PolicyViolationException("that setting is not allowed");
        }
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
