<assembly xmlns="http://maven.apache.org/ASSEMBLY/2.2.0">
  <id>plugin</id>
  <formats>
    <format>zip</format>
  </formats>
  <includeBaseDirectory>false</includeBaseDirectory>
  <fileSets>
    <fileSet>
      <directory>src/main/plugin-metadata</directory>
      <outputDirectory/>
      <filtered>true</filtered>
      <fileMode>0644</fileMode>
    </fileSet>
  </fileSets>
  <dependencySets>
    <dependencySet>
      <fileMode>0644</fileMode>
      <!-- Annotations, which nothing reads at run time. -->
      <excludes>
        <exclude>*:*annotations</exclude>
        <exclude>*:jsr305</exclude>
        <exclude>*:jspecify</exclude>
      </excludes>
    </dependencySet>
  </dependencySets>
</assembly>
