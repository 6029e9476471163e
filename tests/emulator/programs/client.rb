# A user's session with Google's Ruby client. Its argument is the emulator's URL.
require "google/apis/storage_v1"
require "stringio"

Api = Google::Apis::StorageV1
storage = Api::StorageService.new
storage.root_url = "#{ARGV[0]}/"
storage.request_options.retries = 1

def check(actual, expected)
  raise "expected #{expected.inspect[0, 200]}, got #{actual.inspect[0, 200]}" if actual != expected
end

{ "large" => Random.bytes(1_000_003), "empty" => "".b, "dir/a b+c%.txt" => "small".b }.each do |name, data|
  resource = Api::Object.new(name: name, metadata: { "k" => "v" })
  stored = storage.insert_object("bucket", resource, upload_source: StringIO.new(data), content_type: "a/b")
  check [stored.size, stored.content_type, stored.metadata], [data.size, "a/b", { "k" => "v" }]
  check storage.get_object("bucket", name, download_dest: StringIO.new("".b)).string, data
end

storage.insert_object_access_control("bucket", "large", Api::ObjectAccessControl.new(entity: "allUsers", role: "READER"))
check storage.get_object_access_control("bucket", "large", "allUsers").role, "READER"
check storage.list_objects("bucket", delimiter: "/").prefixes, ["dir/"]
storage.list_objects("bucket").items.each { |item| storage.delete_object("bucket", item.name) }
storage.insert_object("bucket", name: "done", upload_source: StringIO.new("ruby"))
