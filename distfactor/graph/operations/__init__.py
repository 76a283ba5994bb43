"""Operations that take users' node sets or partitions: subgraphs, graphs of communities, and partition scores."""
